"""An init container: ends when the bundled Redis has started and loaded its data."""

import os
import sys
import time

import redis

client = redis.Redis.from_url(os.environ["KVRELAY_REDIS_URL"], socket_timeout=2)
while True:
    try:
        client.ping()
        break
    except redis.AuthenticationError:
        sys.exit("Redis refuses the Secret's redis-password: restart Redis if that has changed")
    except redis.RedisError as error:
        print(f"waiting for Redis: {error}", flush=True)
        time.sleep(1)
