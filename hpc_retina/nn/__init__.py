"""Networks, filters, augmentation and learning-rate schedules that several tasks share."""
