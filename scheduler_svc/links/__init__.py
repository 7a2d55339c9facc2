"""The scheduler's end of what a replica does beside plans: adapters, images and KV."""
