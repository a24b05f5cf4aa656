// The boat as a program. It reads "reset SEED" or "step X Y", and answers each line with the reward,
// whether the boat has arrived, and the observation. It ends when its input does.
#include <iostream>
#include <limits>
#include <string>

#include "boat.hpp"

int main() {
  Boat boat;
  std::cout.precision(std::numeric_limits<double>::max_digits10);
  for (std::string order; std::cin >> order;) {
    std::uint32_t seed;
    double x, y, reward = 0;
    if (order == "reset" && std::cin >> seed) {
      boat.Reset(seed);
    } else if (order == "step" && std::cin >> x >> y) {
      reward = boat.Step(x, y);
    } else {
      std::cerr << "expected \"reset SEED\" or \"step X Y\"\n";
      return 2;
    }
    std::cout << reward << ' ' << boat.Arrived();
    for (float value : boat.Observe()) std::cout << ' ' << value;
    std::cout << std::endl;
  }
}
