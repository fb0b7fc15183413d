"""Programs that run beside a cache and not in it: the simulators, the planner and the acceptance test."""
