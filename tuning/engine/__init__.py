"""The one way in which a trial is trained.

`train`, `tune`, `Tuner`, `compare` and `reproduce` plan `Trial`s of a `Task`. The `Executor` skips,
confirms, resumes, shares prefixes and records for them all.
"""
