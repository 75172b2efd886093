"""Knowledge distillation: the teacher, and the dataset that it labels."""
