"""Expert load balancing without a device. A placement holds logical expert ids in slot order."""
