"""All that the host and a stage share: requests, results, sample lists and failures."""
