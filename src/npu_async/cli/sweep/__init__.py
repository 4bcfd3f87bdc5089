"""How `explore` runs its trials, keeps their outcomes and reports on them."""
