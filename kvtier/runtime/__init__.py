"""What everything runs on: clocks, tasks, thread pools, link queues and fork safety."""
