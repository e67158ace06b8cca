"""How far a sequence may run ahead of its reader. The router and the shard's `Generate` keep to the same rule."""

ALLOWANCE_TOKENS = 256


def raised_allowance(allowance: int, num_read: int, ahead: int = ALLOWANCE_TOKENS) -> int | None:
    """Give the allowance to send once the reader has had `num_read` tokens, or None if the present one will do.

    It is raised when half of the lead is used up, so that a sequence whose reader keeps up never pauses.
    """
    if allowance - num_read > ahead // 2:
        return None
    return num_read + ahead
