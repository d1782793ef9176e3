"""The tuning service: a queue of jobs behind a JSON API, Antares's protocol and a web page."""
