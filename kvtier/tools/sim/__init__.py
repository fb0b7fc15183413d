"""The cache's own decisions, driven by a trace, with no bytes behind them."""
