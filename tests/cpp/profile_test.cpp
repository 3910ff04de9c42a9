// A program with no Python reads the profile too. tests/ops/test_profile.py has the damaged files.
#include "comm/profile/profile.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <iterator>

namespace flashcomm {
namespace {

TEST(Profile, AReleasedFileOfFormat1OpensWhole) {
  const ProfileKey key{"AMD EPYC (x86_64, cpu family 25, model 17)", "shm", 2};
  setenv("FLASHCOMM_PROFILE", TEST_DATA "/profile-v1.json", 1);
  const Tuning tuning = load_profile(key).value_or(Profile{}).tuning;
  unsetenv("FLASHCOMM_PROFILE");
  EXPECT_EQ(tuning.fc1_min_tokens, 32);
  EXPECT_EQ(tuning.overlap_min_tokens, Thresholds::kUntuned);
  ASSERT_EQ(tuning.routes.size(), 2U);
  Call call{.op = Op::kMmAllReduce, .tokens = 512, .cols = 576, .all_shards = 576};
  ASSERT_TRUE(tuning.apply(call, "float32"));
  EXPECT_EQ(std::tuple(call.fusion, call.comm_mode, call.chunks), std::tuple(Fusion::kOn, CommMode::kAiv, 4));
  EXPECT_EQ(default_profile_path(key).filename(), "amd-epyc-x86-64-cpu-family-25-model-17-shm-2.json");
}

std::string released_file() {
  std::ifstream file(TEST_DATA "/profile-v1.json");
  return {std::istreambuf_iterator<char>(file), {}};
}

Profile profile_in(const std::string& bytes) {
  const std::string path = testing::TempDir() + "flashcomm-profile-" + std::to_string(getpid());
  const std::shared_ptr<void> removal(nullptr, [&](void*) { std::filesystem::remove(path); });
  std::ofstream(path, std::ios::binary) << bytes;
  return read_profile(path);
}

TEST(Profile, OpensAfterEveryByteOrderMark) {
  std::string little = "\xff\xfe", big = "\xfe\xff";
  for (const char letter : released_file()) {
    little += {letter, '\0'};
    big += {'\0', letter};
  }
  for (const std::string& bytes : {"\xef\xbb\xbf" + released_file(), little, big}) {
    const Profile profile = profile_in(bytes);
    EXPECT_EQ(profile.key.hardware, "AMD EPYC (x86_64, cpu family 25, model 17)");
    EXPECT_EQ(profile.tuning.routes.at(1).chunks, 4);
  }
}

TEST(Profile, EveryTruncationIsRefused) {
  const std::string whole = released_file();
  for (size_t length = 0; length <= whole.rfind('}'); ++length) {
    EXPECT_THROW(profile_in(whole.substr(0, length)), std::invalid_argument) << length;
  }
}

}  // namespace
}  // namespace flashcomm
