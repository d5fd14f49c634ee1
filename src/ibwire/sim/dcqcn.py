"""DCQCN congestion control (Zhu and others, 2015)."""

from ibwire.sim.simulation import SECOND, US, Simulation

# A receiver sends at most one CNP per connection in this time.
CNP_INTERVAL = 50 * US
# The rate increases after this much time, or this many bytes, without a CNP. Alpha decays on the same timer.
_TIMER_PERIOD, _BYTE_COUNTER_LIMIT = 55 * US, 10 * 10**6
# The paper's g and F.
_ALPHA_GAIN, _FAST_RECOVERY_STEPS = 1 / 256, 5
# Fractions of the line rate. The additive increase is the paper's 40 Mb/s at 40 Gb/s.
_ADDITIVE_INCREASE, _HYPER_INCREASE, _MIN_RATE = 1 / 1000, 1 / 100, 1 / 1000


class DCQCN:
    """One sender's DCQCN rate limiter. Its timers are evaluated lazily, so an idle sender costs no events."""

    def __init__(self, simulation: Simulation, line_rate: int) -> None:
        self._simulation, self._line_rate = simulation, line_rate
        self._rate = self._target = self.lowest_rate = float(line_rate)
        self.alpha, self.cnps = 1.0, 0
        self._last_cnp_time = self._timer_steps = self._byte_steps = self._bytes = 0
        self._last_send_time = self._last_size = 0

    @property
    def rate(self) -> float:
        """The current rate limit, in bits per second."""
        periods = (self._simulation.now - self._last_cnp_time) // _TIMER_PERIOD
        while self._timer_steps < periods and self._rate < self._line_rate:
            self._timer_steps += 1
            self._increase_rate()
        return self._rate

    def on_cnp(self) -> None:
        """Cut the rate, and raise alpha."""
        rate, periods = self.rate, (self._simulation.now - self._last_cnp_time) // _TIMER_PERIOD
        if self.cnps:
            self.alpha *= (1 - _ALPHA_GAIN) ** periods
        # CNPs with no increase between them report the same congestion, so the target stays the rate before it.
        if periods or self._byte_steps:
            self._target = rate
        self._rate = max(rate * (1 - self.alpha / 2), _MIN_RATE * self._line_rate)
        self.lowest_rate = min(self.lowest_rate, self._rate)
        self.alpha = (1 - _ALPHA_GAIN) * self.alpha + _ALPHA_GAIN
        self.cnps += 1
        self._last_cnp_time = self._simulation.now
        self._timer_steps = self._byte_steps = self._bytes = 0

    def on_sent(self, size: int) -> None:
        self._last_send_time, self._last_size = self._simulation.now, size
        if self.rate < self._line_rate:
            self._bytes += size
            if self._bytes >= _BYTE_COUNTER_LIMIT:
                self._bytes, self._byte_steps = 0, self._byte_steps + 1
                self._increase_rate()

    def compute_delay(self) -> int:
        """Return the picoseconds until the next packet may start, or until the next rate increase if that is sooner."""
        if (rate := self.rate) == self._line_rate:
            return 0
        now = self._simulation.now
        remaining = self._last_send_time + round(8 * self._last_size * SECOND / rate) - now
        return max(min(remaining, _TIMER_PERIOD - (now - self._last_cnp_time) % _TIMER_PERIOD), 0)

    def _increase_rate(self) -> None:
        fewer, more = sorted((self._timer_steps, self._byte_steps))
        if fewer > _FAST_RECOVERY_STEPS:
            self._target += (fewer - _FAST_RECOVERY_STEPS) * _HYPER_INCREASE * self._line_rate
        elif more > _FAST_RECOVERY_STEPS:
            self._target += _ADDITIVE_INCREASE * self._line_rate
        self._target = min(self._target, self._line_rate)
        self._rate = (self._rate + self._target) / 2
