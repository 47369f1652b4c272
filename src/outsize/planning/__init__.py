"""From a program, the layouts of its arrays and a budget to a plan. Opens no file and runs no kernel."""
