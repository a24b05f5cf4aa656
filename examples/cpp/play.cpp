// Runs an exported policy on the boat, with ONNX Runtime and no Python: play policy.onnx SEED...
// It prints each episode's return.
#include <onnxruntime_cxx_api.h>

#include <filesystem>
#include <iostream>
#include <string>

#include "boat.hpp"

double Play(Ort::Session& policy, std::uint32_t seed) {
  const char* input_name = "observation";
  const char* output_name = "action";
  const auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
  Boat boat;
  boat.Reset(seed);
  double score = 0;
  for (int step = 0; step < Boat::kMostSteps; ++step) {
    // The file scales the observation and bounds the action itself. The first axis is the batch.
    auto observation = boat.Observe();
    const std::int64_t shape[] = {1, observation.size()};
    auto input = Ort::Value::CreateTensor<float>(memory, observation.data(), observation.size(), shape, 2);
    auto outputs = policy.Run(Ort::RunOptions{}, &input_name, &input, 1, &output_name, 1);
    const float* thrust = outputs[0].GetTensorData<float>();
    score += boat.Step(thrust[0], thrust[1]);
    if (boat.Arrived()) break;
  }
  return score;
}

int main(int count, char** arguments) try {
  if (count < 3) {
    std::cerr << "usage: play policy.onnx SEED...\n";
    return 2;
  }
  Ort::Env runtime;
  runtime.DisableTelemetryEvents();
  Ort::SessionOptions options;
  options.SetIntraOpNumThreads(1);
  Ort::Session policy(runtime, std::filesystem::path(arguments[1]).c_str(), options);
  for (int place = 2; place < count; ++place) std::cout << Play(policy, std::stoul(arguments[place])) << '\n';
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
