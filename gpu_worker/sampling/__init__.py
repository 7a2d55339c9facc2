"""From logits to tokens: penalties, grammar bitmasks, the draw, and logprobs."""
