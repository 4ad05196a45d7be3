"""What the stand-in forward pass produces, which the logs have to show."""

LAYERS, HEADS, BATCH = 4, 4, 4  # the MTP layer comes after these, and all but the first layer have experts
MTP_LOSS = 0.5


def balancing_loss(layer):
    return 2.0**layer


def logit(step, layer, head):
    """The largest is in the last head of the MTP layer, which rank 0 lacks under both PP and TP."""
    return step + 10.0 * layer + head / 4
