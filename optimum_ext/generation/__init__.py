"""Static-shape generation: shapes are decided on the host, and state lives on the device."""
