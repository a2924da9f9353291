"""What any program needs of its machine: files, threads and forks."""
