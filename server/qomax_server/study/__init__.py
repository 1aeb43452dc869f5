"""Trials, leases, budgets and idempotency. Pure: callers supply the time and the stored trials."""
