"""What a key may send, what it has used, and the record of what was refused."""
