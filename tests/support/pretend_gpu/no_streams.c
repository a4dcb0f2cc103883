/* Replaces torch's at::accelerator::isAccelerator(DeviceType), so that autograd asks the CUDA driver for no streams. */
_Bool _ZN2at11accelerator13isAcceleratorEN3c1010DeviceTypeE(char device_type) { return 0; }
