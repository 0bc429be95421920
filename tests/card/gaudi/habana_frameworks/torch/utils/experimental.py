import enum

synDeviceType = enum.Enum("synDeviceType", ["synDeviceGaudi2", "synDeviceGaudi3"])


def _get_device_type():
    return synDeviceType.synDeviceGaudi2


def _set_scale_attributes(is_hardware_aligned, scale_hash):
    pass


def _set_is_dynamic_quantization(dynamic):
    pass
