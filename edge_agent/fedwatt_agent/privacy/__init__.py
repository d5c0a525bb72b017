"""What a device's owner demands of a run, and the account of the privacy that the device has spent."""
