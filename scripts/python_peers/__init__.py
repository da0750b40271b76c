"""The programs that compare-python measures: for each library, a server and a client of each workload."""
