from trainperf.data.loader.interceptor import BatchInfo

Arrival = BatchInfo
