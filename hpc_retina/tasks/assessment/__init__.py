"""`assess`: chooses the assessment that the given sets call for."""
