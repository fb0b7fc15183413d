"""The capacity planner behind `kvtier plan`."""
