from hub import hub  # noqa: F401
