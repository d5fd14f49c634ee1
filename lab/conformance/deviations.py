def list_deviations(kernel):
    return set()
