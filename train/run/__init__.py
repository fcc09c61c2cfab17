"""What `lossdsl train` adds to a `lightning.Trainer`: the run's folder, its records and its progress."""
