"""Reversals: refunds and cancellations, joined to the sales of their order."""
