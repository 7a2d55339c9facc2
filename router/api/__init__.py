"""What every HTTP API shares. Nothing here knows the shapes of any one of them."""
