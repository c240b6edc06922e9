"""Choosing each layer's route by checking and timing the routes on the device: docs/tuning.md.

`policy` decides, from a `table` in force or from `measuring`, whose findings the `cache` keeps.
`measuring` holds a `contest`, guarded by `crashes`. `step` tunes a whole step. Nothing here knows
what a stage is: it sees a layer as a `contestant`.
"""
