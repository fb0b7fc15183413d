"""One suite a module. Each has `cases(plan)`, and its docstring is its method, which the report repeats."""
