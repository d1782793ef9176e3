"""The chunked skeleton: linear attention as matrix products over chunks of steps."""
