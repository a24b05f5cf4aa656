"""Several learners. Each runs the whole update, and they share only the work inside `gradient_step`."""
