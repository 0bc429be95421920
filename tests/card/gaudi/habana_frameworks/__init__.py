"""A simulated Gaudi: the vendor's Python API, as strict as its documentation, over `simcard`."""
