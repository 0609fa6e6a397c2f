def explain(error: BaseException) -> str:
    return str(error)
