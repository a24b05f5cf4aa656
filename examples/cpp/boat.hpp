// A simulator that knows nothing of Python: a boat must reach a buoy at the origin, against a current.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <random>

class Boat {
 public:
  using Observation = std::array<float, 5>;  // x, y, the velocity, and the current
  static constexpr int kMostSteps = 100;

  // All randomness comes from this seed, so that Rollcast can replay an episode after a crash.
  void Reset(std::uint32_t seed) {
    std::mt19937 random(seed);
    auto draw = [&](double most) { return most * (random() / 2147483648.0 - 1); };
    x_ = draw(10);
    y_ = draw(10);
    current_ = draw(0.5);
    vx_ = vy_ = 0;
  }

  // Each thrust is between -1 and 1. Returns the reward.
  double Step(double thrust_x, double thrust_y) {
    vx_ += 0.2 * (std::clamp(thrust_x, -1.0, 1.0) + current_ - vx_);
    vy_ += 0.2 * (std::clamp(thrust_y, -1.0, 1.0) - vy_);
    x_ += 0.5 * vx_;
    y_ += 0.5 * vy_;
    return Arrived() ? 10 : -0.1 * std::hypot(x_, y_);
  }

  bool Arrived() const { return std::hypot(x_, y_) < 0.5; }

  Observation Observe() const { return {float(x_), float(y_), float(vx_), float(vy_), float(current_)}; }

 private:
  double x_ = 0, y_ = 0, vx_ = 0, vy_ = 0, current_ = 0;
};
