"""Offline tools: the simulators, the capacity planner and the acceptance test. A running cache never imports them."""
