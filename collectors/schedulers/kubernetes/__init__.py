"""Kubernetes as a scheduler. A workload, such as a Job with its pods, is a job.

`api` talks to the API server, and `watch` keeps a copy of one kind of object. `objects` and `pods`
parse them, and `metadata` reads owners and settings from labels and annotations. `cluster` holds
the watches, `workloads` turns pods into jobs, and `actions` changes a workload as `kinds` says.
`scheduler` is what the collector uses, and `containers` finds the pod of a local process.
"""
