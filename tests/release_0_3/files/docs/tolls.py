def toll(axles):
    return 2 * axles
