"""Findings, as pure functions of records. Each says what happened, then the cause, and then the fix."""
