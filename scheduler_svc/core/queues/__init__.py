"""The queue of waiting requests and its policies. The planner sees only `RequestQueue`."""
