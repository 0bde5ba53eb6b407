"""Images in and out. Nothing here imports torch, so decoding processes start at once."""
