"""`python -m jsegment --check-gpu`: `supervisor` runs `worker`, which goes through `cases`."""
