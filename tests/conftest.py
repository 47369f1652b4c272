import jax

# Meshes and the device path are tested on simulated devices.
jax.config.update("jax_num_cpu_devices", 4)
