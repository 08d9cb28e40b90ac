# Provides AWS::aws-c-s3, the S3 client. Distributions lack a version that reads into the caller's
# buffer, so it is built, once, from AWS's source package `awscrt`, against the system's OpenSSL.

set(awscrt_version 0.38.3)
set(awscrt_sha256 0c9ba8bcd504aec7a7fd1dadd7055e832ef5d9306896954c14ed36814a4a4e91)
set(SHARDKEEP_AWSCRT_ARCHIVE "" CACHE FILEPATH
    "awscrt-${awscrt_version}.tar.gz, for a build without a network; otherwise pip fetches it")

# Builds share the client if the environment names a folder for it.
set(aws_prefix ${PROJECT_BINARY_DIR}/awscrt-${awscrt_version})
if(DEFINED ENV{SHARDKEEP_CACHE})
  set(aws_prefix $ENV{SHARDKEEP_CACHE}/awscrt-${awscrt_version})
endif()

function(run_quietly)
  execute_process(COMMAND ${ARGN} RESULT_VARIABLE failed OUTPUT_VARIABLE said ERROR_VARIABLE said)
  if(failed)
    message(FATAL_ERROR "${said}\nThe S3 client could not be built. -DSHARDKEEP_S3=OFF does without it.")
  endif()
endfunction()

function(unpack_awscrt work)
  set(archive ${SHARDKEEP_AWSCRT_ARCHIVE})
  if(NOT archive)
    find_package(Python REQUIRED COMPONENTS Interpreter)
    file(WRITE ${work}/wanted.txt "awscrt==${awscrt_version} --hash=sha256:${awscrt_sha256}")
    run_quietly(${Python_EXECUTABLE} -m pip download --no-deps --no-binary awscrt
                -r ${work}/wanted.txt -d ${work})
    set(archive ${work}/awscrt-${awscrt_version}.tar.gz)
  endif()
  file(SHA256 ${archive} found)
  if(NOT found STREQUAL awscrt_sha256)
    message(FATAL_ERROR "${archive} is not awscrt-${awscrt_version}.tar.gz")
  endif()
  file(ARCHIVE_EXTRACT INPUT ${archive} DESTINATION ${work})
endfunction()

function(build_awscrt)
  message(NOTICE "Building the S3 client into ${aws_prefix}")
  set(work ${aws_prefix}.work)
  file(REMOVE_RECURSE ${work} ${aws_prefix})
  unpack_awscrt(${work})
  cmake_host_system_information(RESULT cores QUERY NUMBER_OF_LOGICAL_CORES)
  foreach(library s2n aws-c-common aws-c-sdkutils aws-c-cal aws-c-io aws-checksums
                  aws-c-compression aws-c-http aws-c-auth aws-c-s3)
    set(source ${work}/awscrt-${awscrt_version}/crt/${library})
    run_quietly(${CMAKE_COMMAND} -S ${source} -B ${work}/${library} -G ${CMAKE_GENERATOR}
                -DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM} -DCMAKE_C_COMPILER=${CMAKE_C_COMPILER}
                -DCMAKE_BUILD_TYPE=Release -DCMAKE_C_FLAGS_RELEASE=-O2\ -DNDEBUG
                -DCMAKE_POSITION_INDEPENDENT_CODE=ON -DBUILD_TESTING=OFF -DUSE_OPENSSL=ON
                -DS2N_USE_CRYPTO_SHARED_LIBS=ON -DUNSAFE_TREAT_WARNINGS_AS_ERRORS=OFF
                -DCMAKE_PREFIX_PATH=${aws_prefix} -DCMAKE_INSTALL_PREFIX=${aws_prefix}
                -DCMAKE_INSTALL_LIBDIR=lib)
    run_quietly(${CMAKE_COMMAND} --build ${work}/${library} --parallel ${cores} --target install)
    file(GLOB notices ${source}/LICENSE* ${source}/NOTICE* ${source}/THIRD-PARTY*)
    file(COPY ${notices} DESTINATION ${aws_prefix}/licenses/${library})
  endforeach()
  file(REMOVE_RECURSE ${work})
  file(TOUCH ${aws_prefix}/complete)
endfunction()

file(LOCK ${aws_prefix}.lock GUARD FILE)
if(NOT EXISTS ${aws_prefix}/complete)
  build_awscrt()
endif()
list(PREPEND CMAKE_PREFIX_PATH ${aws_prefix})
set(AWS_USE_CRYPTO_SHARED_LIBS ON)
set(S2N_USE_CRYPTO_SHARED_LIBS ON)
find_package(aws-c-s3 REQUIRED)
