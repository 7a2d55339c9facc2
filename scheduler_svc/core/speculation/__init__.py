"""How many tokens to draft. The planner sees only `DraftPolicy`."""
