"""The programs that compare-python measures: a module for each library, with a server and a client for each workload."""
