import simcard


def _flush_disk_cache():
    simcard.write_recipes()
