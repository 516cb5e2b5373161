"""Running a pass: cutting a source into tasks, and running those on threads or a cluster."""
