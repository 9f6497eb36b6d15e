"""What runs inside a job. Python 3.8 and the standard library; nothing else of Leverbook's."""
