"""The tuning service: a JSON API, Antares's REST protocol and a web page, over one queue of jobs.

A request passes the `gate` to `api` or `antares`, and these call the `service`. Its
`request_validator` has a `job_worker`, in a child process, read the request as one of the `tasks`.
That becomes a row in `jobs`, which the `dispatcher` gives to another job worker to tune. The
`job_recorder` saves what the tuning finds.
"""
